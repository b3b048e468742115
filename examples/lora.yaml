# LoRA on stock vLLM. The trainer saves PEFT adapters, and requests ask for "model": "tuned".
apiVersion: weightsync.dev/v1alpha1
kind: WeightSync
metadata:
  name: policy
spec:
  trainer:
    podSelector: {matchLabels: {app: trainer}}
  source:
    path: /checkpoints/run-7
    adapterName: tuned
  rollouts:
    - name: serve
      engine: vllm
      deployment:
        replicas: 2
        template:
          spec:
            containers:
              - name: vllm
                image: vllm/vllm-openai:v0.35.0
                args:
                  - HuggingFaceTB/SmolLM2-135M-Instruct
                  - '--weight-transfer-config={"backend":"nccl"}'
                  - --enable-lora
                  - --max-lora-rank=16
                env:
                  - {name: VLLM_ALLOW_RUNTIME_LORA_UPDATING, value: "1"}
                resources:
                  limits: {nvidia.com/gpu: 1}
                volumeMounts:
                  - {name: shm, mountPath: /dev/shm}
            volumes:
              - {name: shm, emptyDir: {medium: Memory}}

# Pods pass deltas on to each other while they serve. The sender needs no GPU.
apiVersion: weightsync.dev/v1alpha1
kind: WeightSync
metadata:
  name: policy
spec:
  trainer:
    podSelector: {matchLabels: {app: trainer}}
  source:
    path: /checkpoints/run-7
    retain: 3 # spec.version can go back to any of these, even with the trainer gone
  rollouts:
    - name: serve
      engine: vllm
      transfer: {mode: Relay}
      strategy: {maxLag: 2}
      deployment:
        replicas: 8
        template:
          spec:
            containers:
              - name: vllm
                image: vllm/vllm-openai:v0.35.0
                args: [HuggingFaceTB/SmolLM2-135M-Instruct]
                resources:
                  # The engine's own memory, and one copy of the model.
                  limits: {nvidia.com/gpu: 1, memory: 8Gi}
                volumeMounts:
                  - {name: shm, mountPath: /dev/shm}
            volumes:
              - {name: shm, emptyDir: {medium: Memory}}

# Adopts pods that you already run, here a Deployment of stock vLLM. Your trainer's pod needs the
# labels app=trainer and weightsync.dev/name=policy, and a GPU.
apiVersion: weightsync.dev/v1alpha1
kind: WeightSync
metadata:
  name: policy
spec:
  trainer:
    podSelector: {matchLabels: {app: trainer}}
  source:
    path: /checkpoints/run-7
  rollouts:
    - name: serve
      engine: vllm
      podSelector: {matchLabels: {app: rollout}}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: rollout
spec:
  replicas: 2
  selector: {matchLabels: {app: rollout}}
  template:
    metadata:
      labels:
        app: rollout
        weightsync.dev/name: policy # opts in
    spec:
      readinessGates:
        - conditionType: weightsync.dev/ready # no traffic on the wrong weights
      enableServiceLinks: false
      containers:
        - name: vllm
          image: vllm/vllm-openai:v0.35.0
          args:
            - HuggingFaceTB/SmolLM2-135M-Instruct
            - '--weight-transfer-config={"backend":"nccl"}'
          env:
            - {name: VLLM_SERVER_DEV_MODE, value: "1"}
          readinessProbe:
            httpGet: {path: /health, port: 8000}
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: shm, emptyDir: {medium: Memory}}

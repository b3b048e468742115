# Stock ms-swift. For REGISTRY, take the nearest of those that ms-swift's manual lists.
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
      engine: swift
      deployment:
        replicas: 2
        template:
          spec:
            containers:
              - name: swift
                image: REGISTRY/modelscope-repo/modelscope:ubuntu22.04-cuda13.0.3-py312-torch2.14.0-vllm0.33.0-modelscope1.40.3-swift4.6.0
                command: [swift, rollout]
                args: [--model, Qwen/Qwen2.5-0.5B-Instruct, --host, 0.0.0.0, --port, "8000"]
                resources:
                  limits: {nvidia.com/gpu: 1}
                volumeMounts:
                  - {name: shm, mountPath: /dev/shm}
            volumes:
              - {name: shm, emptyDir: {medium: Memory}}

apiVersion: weightsync.dev/v1alpha1
kind: WeightSync
metadata:
  name: demo
spec:
  source:
    path: /checkpoints
  trainer:
    deployment:
      template:
        spec:
          terminationGracePeriodSeconds: 1
          containers:
            - name: trainer
              image: localhost/trainer:lab
              command: [python3, /code/train.py, /models/smollm2, /checkpoints]
              volumeMounts:
                - {name: code, mountPath: /code}
                - {name: checkpoints, mountPath: /checkpoints}
          volumes:
            - {name: code, configMap: {name: demo-code}}
            - {name: checkpoints, emptyDir: {}}
  rollouts:
    - name: serve
      engine: vllm
      deployment:
        replicas: 2
        template:
          spec:
            terminationGracePeriodSeconds: 1
            containers:
              - name: vllm
                image: localhost/vllm:lab
                args:
                  - /models/smollm2
                  - '--weight-transfer-config={"backend":"nccl"}'
                  - --host=0.0.0.0
                  # In float32, greedy answers equal those of transformers.
                  - --dtype=float32
                  # The rest fit the engine onto a small CPU.
                  - --enforce-eager
                  - --max-model-len=512
                  - --max-num-seqs=4
                  - --kv-cache-memory-bytes=100000000
                  - --gpu-memory-utilization=0.1
                volumeMounts:
                  - {name: shm, mountPath: /dev/shm}
            volumes:
              - {name: shm, emptyDir: {medium: Memory}}

# The operator creates both Deployments. The "trainer" here only sends: it reads checkpoints that
# anything may write to the volume, so versions stay available after a training Job has ended.
apiVersion: weightsync.dev/v1alpha1
kind: WeightSync
metadata:
  name: policy
spec:
  source:
    path: /checkpoints/run-7
  trainer:
    deployment:
      template:
        spec:
          containers:
            - name: sender
              # Any image with torch, numpy and requests. This one has the engines' NCCL release.
              image: vllm/vllm-openai:v0.35.0
              command: [sleep, infinity]
              resources:
                limits: {nvidia.com/gpu: 1}
              volumeMounts:
                - {name: checkpoints, mountPath: /checkpoints, readOnly: true}
          volumes:
            - {name: checkpoints, persistentVolumeClaim: {claimName: checkpoints}}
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
                resources:
                  limits: {nvidia.com/gpu: 1}
                volumeMounts:
                  - {name: shm, mountPath: /dev/shm}
            volumes:
              - {name: shm, emptyDir: {medium: Memory}}

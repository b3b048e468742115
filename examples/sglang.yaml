# Stock SGLang. The operator starts it with the admin key, and uses that key for updates:
#   kubectl create secret generic engine --from-literal=admin="$(openssl rand -hex 16)"
#   kubectl label secret engine weightsync.dev/name=policy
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
      engine: sglang
      apiKeySecretRef: {name: engine, key: admin}
      bootstrap: Seed # a new pod copies its weights from a running one
      deployment:
        replicas: 2
        template:
          spec:
            containers:
              - name: sglang
                image: lmsysorg/sglang:v1.0.1
                command: [python3, -m, sglang.launch_server]
                args: [--model-path=HuggingFaceTB/SmolLM2-135M-Instruct, --host=0.0.0.0]
                resources:
                  limits: {nvidia.com/gpu: 1}
                volumeMounts:
                  - {name: shm, mountPath: /dev/shm}
            volumes:
              - {name: shm, emptyDir: {medium: Memory}}

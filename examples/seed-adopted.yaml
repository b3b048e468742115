# SGLang pods of your own Deployment that fork from a seed. They need the init container, the volume
# and the flag that are marked below. The Secret is that of sglang.yaml.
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
      podSelector: {matchLabels: {app: rollout}}
      apiKeySecretRef: {name: engine, key: admin}
      bootstrap: Seed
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
        weightsync.dev/name: policy
    spec:
      readinessGates:
        - conditionType: weightsync.dev/ready
      enableServiceLinks: false
      initContainers:
        - name: weightsync-seed # for Seed: the operator looks for this name
          image: lmsysorg/sglang:v1.0.1
          command:
            - sh
            - -c
            - for i in $(seq 600); do [ -s /weightsync/seed.yaml ] && break; sleep 1; done
          volumeMounts:
            - {name: seed, mountPath: /weightsync}
      containers:
        - name: sglang
          image: lmsysorg/sglang:v1.0.1
          command: [python3, -m, sglang.launch_server]
          args:
            - --model-path=HuggingFaceTB/SmolLM2-135M-Instruct
            - --host=0.0.0.0
            - --config # for Seed
            - /weightsync/seed.yaml
          env:
            - {name: SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION, value: "0"}
            - name: SGLANG_ADMIN_API_KEY
              valueFrom: {secretKeyRef: {name: engine, key: admin}}
          readinessProbe:
            httpGet: {path: /health, port: 30000}
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: seed, mountPath: /weightsync}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: seed # for Seed: the operator puts SGLang's flags in this annotation
          downwardAPI:
            items:
              - path: seed.yaml
                fieldRef: {fieldPath: "metadata.annotations['weightsync.dev/seed']"}
        - {name: shm, emptyDir: {medium: Memory}}

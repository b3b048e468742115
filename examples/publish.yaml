# A trainer of two pods that calls weightsync.publish(), so there is no source.path.
apiVersion: weightsync.dev/v1alpha1
kind: WeightSync
metadata: {name: policy}
spec:
  trainer:
    podSelector: {matchLabels: {app: trainer}}
  rollouts:
    - name: serve
      engine: vllm
      podSelector: {matchLabels: {app: rollout}} # as in adopt-pods.yaml
---
apiVersion: v1
kind: Service
metadata: {name: trainer}
spec:
  clusterIP: None
  selector: {app: trainer}
---
apiVersion: batch/v1
kind: Job
metadata: {name: trainer}
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  template:
    metadata:
      labels: {app: trainer, weightsync.dev/name: policy}
    spec:
      subdomain: trainer
      restartPolicy: Never
      automountServiceAccountToken: false
      containers:
        - name: main
          image: REGISTRY/my-trainer # with `pip install --no-deps` of weightsync
          command: [torchrun, --nnodes=2, --nproc-per-node=gpu]
          args:
            - --node-rank=$(JOB_COMPLETION_INDEX)
            - --master-addr=trainer-0.trainer
            - --master-port=29400 # torchrun's default is the first of spec.ports
            - train.py
          resources:
            limits: {nvidia.com/gpu: 8}

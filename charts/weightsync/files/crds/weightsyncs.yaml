# Generated from operator/resource.py by `make generate`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: weightsyncs.weightsync.dev
spec:
  group: weightsync.dev
  scope: Namespaced
  names:
    kind: WeightSync
    plural: weightsyncs
    singular: weightsync
    shortNames:
    - wsync
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Ready
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].status
      priority: 0
    - name: Target
      type: string
      jsonPath: .status.target.name
      priority: 0
    - name: Current
      type: string
      jsonPath: .status.current.name
      priority: 0
    - name: Updated
      type: integer
      jsonPath: .status.updatedReplicas
      priority: 0
    - name: Replicas
      type: integer
      jsonPath: .status.replicas
      priority: 0
    - name: Reason
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].reason
      priority: 0
    - name: Source
      type: string
      jsonPath: .status.conditions[?(@.type=="SourceReady")].reason
      priority: 0
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
      priority: 0
    - name: Message
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].message
      priority: 1
    schema:
      openAPIV3Schema:
        description: Makes a set of inference pods serve one version of a trainer's weights.
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
          spec:
            properties:
              trainer:
                properties:
                  podSelector:
                    properties:
                      matchLabels:
                        additionalProperties:
                          type: string
                        default: {}
                        description: Labels that a pod must have.
                        type: object
                      matchExpressions:
                        default: []
                        description: Requirements that a pod's labels must meet.
                        items:
                          properties:
                            key:
                              description: The label's key.
                              type: string
                            operator:
                              description: How the label relates to the values.
                              enum:
                              - In
                              - NotIn
                              - Exists
                              - DoesNotExist
                              type: string
                            values:
                              default: []
                              description: The values, for In and NotIn.
                              items:
                                type: string
                              type: array
                          required:
                          - key
                          - operator
                          type: object
                          x-kubernetes-validations:
                          - message: In and NotIn need values; Exists and DoesNotExist take none
                            rule: (self.operator in ['In', 'NotIn']) == (size(self.values) > 0)
                        maxItems: 32
                        type: array
                    type: object
                    x-kubernetes-validations:
                    - message: give matchLabels or matchExpressions
                      rule: size(self.matchLabels) + size(self.matchExpressions) > 0
                    description: Adopts existing pods of any workload kind. They must opt in with the
                      label weightsync.dev/name, set to this resource's name.
                  deployment:
                    properties:
                      replicas:
                        maximum: 1000
                        minimum: 0
                        type: integer
                        description: How many pods to run. Leave it out to let an autoscaler decide.
                      template:
                        description: A pod template. The operator adds its labels, and for a rollout the
                          readiness gate, any missing probes and the engine's environment.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                    required:
                    - template
                    type: object
                    description: Has the operator create and own a Deployment.
                  container:
                    maxLength: 63
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                    type: string
                    description: The container to use. The default is the pod's first.
                type: object
                x-kubernetes-validations:
                - message: give either podSelector or deployment
                  rule: has(self.podSelector) != has(self.deployment)
                description: The trainer's pods. One of them sends. With publish(), all are asked for
                  their parts.
              source:
                properties:
                  path:
                    maxLength: 4096
                    type: string
                    description: 'In the trainer''s container: one checkpoint or PEFT LoRA adapter, or
                      a folder of them named step-N, checkpoint-N, global_step_N or iter_N. Leave it out
                      if the trainer calls publish().'
                    x-kubernetes-validations:
                    - message: must be an absolute path
                      rule: self.startsWith('/')
                  config:
                    maxLength: 4096
                    type: string
                    description: 'In the trainer''s container: the model''s Hugging Face config.json,
                      or its folder, for checkpoints that have none.'
                    x-kubernetes-validations:
                    - message: must be an absolute path
                      rule: self.startsWith('/')
                  adapterName:
                    maxLength: 128
                    pattern: ^[A-Za-z0-9][-A-Za-z0-9_./]{0,127}$
                    type: string
                    description: The name by which requests ask for an adapter in path. The default is
                      the resource's.
                  retain:
                    default: 2
                    description: How many versions each Relay pod keeps, to roll back to with no trainer.
                      All but the newest take only the memory of what has changed since.
                    maximum: 16
                    minimum: 1
                    type: integer
                type: object
                x-kubernetes-validations:
                - message: 'config goes with path: publish() takes its own'
                  rule: has(self.path) || !has(self.config)
                default:
                  retain: 2
                description: Where versions come from.
              version:
                default: latest
                description: latest follows the highest finished step, or the last version published.
                  A name pins that version, and can roll back to a folder. Pods follow a pinned name if
                  it is saved again.
                maxLength: 63
                pattern: ^[A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?$
                type: string
              rollouts:
                description: The inference pods. A pod that several rollouts select belongs to the first.
                items:
                  properties:
                    podSelector:
                      properties:
                        matchLabels:
                          additionalProperties:
                            type: string
                          default: {}
                          description: Labels that a pod must have.
                          type: object
                        matchExpressions:
                          default: []
                          description: Requirements that a pod's labels must meet.
                          items:
                            properties:
                              key:
                                description: The label's key.
                                type: string
                              operator:
                                description: How the label relates to the values.
                                enum:
                                - In
                                - NotIn
                                - Exists
                                - DoesNotExist
                                type: string
                              values:
                                default: []
                                description: The values, for In and NotIn.
                                items:
                                  type: string
                                type: array
                            required:
                            - key
                            - operator
                            type: object
                            x-kubernetes-validations:
                            - message: In and NotIn need values; Exists and DoesNotExist take none
                              rule: (self.operator in ['In', 'NotIn']) == (size(self.values) > 0)
                          maxItems: 32
                          type: array
                      type: object
                      x-kubernetes-validations:
                      - message: give matchLabels or matchExpressions
                        rule: size(self.matchLabels) + size(self.matchExpressions) > 0
                      description: Adopts existing pods of any workload kind. They must opt in with the
                        label weightsync.dev/name, set to this resource's name.
                    deployment:
                      properties:
                        replicas:
                          maximum: 1000
                          minimum: 0
                          type: integer
                          description: How many pods to run. Leave it out to let an autoscaler decide.
                        template:
                          description: A pod template. The operator adds its labels, and for a rollout
                            the readiness gate, any missing probes and the engine's environment.
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                      required:
                      - template
                      type: object
                      description: Has the operator create and own a Deployment.
                    container:
                      maxLength: 63
                      pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                      type: string
                      description: The container to use. The default is the pod's first.
                    name:
                      description: Unique within this resource. An owned Deployment is named RESOURCE-NAME.
                      maxLength: 40
                      pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                      type: string
                      x-kubernetes-validations:
                      - message: that name is the trainer's
                        rule: self != 'trainer'
                    engine:
                      description: The inference engine that the pods run. swift is ms-swift's `swift
                        rollout`.
                      enum:
                      - vllm
                      - sglang
                      - swift
                      type: string
                    port:
                      maximum: 65535
                      minimum: 1
                      type: integer
                      description: 'The engine''s HTTP port. The default is the engine''s own: 30000 for
                        SGLang, else 8000.'
                    apiKeySecretRef:
                      properties:
                        name:
                          description: The Secret's name. It must opt in with the label weightsync.dev/name.
                          maxLength: 253
                          pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                          type: string
                        key:
                          description: The key within it.
                          maxLength: 253
                          minLength: 1
                          type: string
                      required:
                      - name
                      - key
                      type: object
                      description: The key for the engine's control routes. SGLang 1.0 needs one. An owned
                        Deployment of SGLang is started with it.
                    bootstrap:
                      default: Sync
                      description: 'How a new pod gets its first weights. Sync: it boots, and is then
                        updated. Seed: a new SGLang pod copies them from a running one as it boots, and
                        falls back to Sync.'
                      enum:
                      - Sync
                      - Seed
                      type: string
                    recovery:
                      default: Evict
                      description: What happens to a pod whose engine no longer answers after a failed
                        update. Either way it takes no traffic.
                      enum:
                      - Evict
                      - Manual
                      type: string
                    transfer:
                      properties:
                        mode:
                          default: Broadcast
                          description: 'Broadcast: the trainer pod''s job joins the engines'' own process
                            groups. Relay: jobs pass deltas from pod to pod while the engines serve, and
                            each engine then loads a local copy.'
                          enum:
                          - Broadcast
                          - Relay
                          type: string
                        backend:
                          default: nccl
                          description: The library that carries the broadcast. With gloo, which only SGLang
                            has, the trainer's pod needs no GPU.
                          enum:
                          - nccl
                          - gloo
                          type: string
                        bucketSize:
                          default: 128Mi
                          description: Bytes in one broadcast. Each group's sender holds two buckets in
                            host memory and two on its GPU, and each engine rank holds two. In Relay,
                            SGLang is handed buckets through /dev/shm.
                          maxLength: 16
                          pattern: ^[0-9]{1,12}(Ki|Mi|Gi|k|M|G)?$
                          type: string
                          x-kubernetes-validations:
                          - message: must be between 1Ki and 16Gi
                            rule: '!quantity(self).isLessThan(quantity(''1Ki'')) && !quantity(self).isGreaterThan(quantity(''16Gi''))'
                        maxGroupSize:
                          default: 8
                          description: The most pods that share one broadcast. A failed transfer reaches
                            only its own group. With ms-swift, each pod has a group of its own.
                          maximum: 128
                          minimum: 1
                          type: integer
                        stagingDir:
                          default: ''
                          description: 'In the engine''s container: a folder for Relay''s copy of the
                            model. The default is the container''s own memory.'
                          maxLength: 4096
                          type: string
                          x-kubernetes-validations:
                          - message: must be an absolute path
                            rule: self == '' || self.startsWith('/')
                      type: object
                      x-kubernetes-validations:
                      - message: 'stagingDir goes with mode: Relay'
                        rule: self.mode == 'Relay' || self.stagingDir == ''
                      default:
                        mode: Broadcast
                        backend: nccl
                        bucketSize: 128Mi
                        maxGroupSize: 8
                        stagingDir: ''
                      description: How weights travel.
                    strategy:
                      properties:
                        inFlight:
                          enum:
                          - Keep
                          - Drain
                          - Abort
                          type: string
                          description: What an update does to running requests. Keep freezes them, and
                            they go on with the new weights. Drain lets them finish first. Abort ends
                            them. With Drain and Abort, vLLM answers 503 to new requests until the update
                            ends; with Keep, they wait. The default is Keep, but ms-swift has only Drain.
                        maxLag:
                          maximum: 1000000
                          minimum: 0
                          type: integer
                          description: How many versions a pod may be behind the target and be ready.
                            If no ready pod is that close, it counts from the newest ready one, so some
                            always are. The default is no limit.
                      type: object
                      default: {}
                      description: How an update treats traffic.
                  required:
                  - name
                  - engine
                  type: object
                  x-kubernetes-validations:
                  - message: give either podSelector or deployment
                    rule: has(self.podSelector) != has(self.deployment)
                  - message: only SGLang has the gloo backend
                    rule: self.engine == 'sglang' || self.transfer.backend == 'nccl'
                  - message: SGLang has no Drain mode
                    rule: self.engine != 'sglang' || self.strategy.?inFlight.orValue('') != 'Drain'
                  - message: ms-swift cannot pause, so it has only the Drain mode
                    rule: self.engine != 'swift' || self.strategy.?inFlight.orValue('Drain') == 'Drain'
                  - message: only SGLang forks from a seed
                    rule: self.engine == 'sglang' || self.bootstrap != 'Seed'
                  - message: ms-swift cannot load a local copy, so it has only the Broadcast mode
                    rule: self.engine != 'swift' || self.transfer.mode != 'Relay'
                maxItems: 16
                minItems: 1
                type: array
                x-kubernetes-list-map-keys:
                - name
                x-kubernetes-list-type: map
              ports:
                properties:
                  from:
                    default: 29500
                    description: The first port.
                    maximum: 65535
                    minimum: 1024
                    type: integer
                  to:
                    default: 29999
                    description: The last port.
                    maximum: 65535
                    minimum: 1024
                    type: integer
                type: object
                x-kubernetes-validations:
                - message: 'from must be below to: the job takes one port, and each group one'
                  rule: self.from < self.to
                default:
                  from: 29500
                  to: 29999
                description: Ports that the operator may use in the pods. Taken ones are skipped.
              launch:
                default: Exec
                description: 'Exec: the operator starts the job with the trainer container''s own Python.'
                type: string
                enum:
                - Exec
              timeout:
                default: 10m
                description: The longest that one update of one group may take. In Relay, a pod has this
                  long to stage, and as long again to load.
                maxLength: 24
                pattern: ^([0-9]{1,6}(h|m|s)){1,3}$
                type: string
                x-kubernetes-validations:
                - message: must be between 5s and 24h
                  rule: duration(self) >= duration('5s') && duration(self) <= duration('24h')
              suspend:
                default: false
                description: Keeps the target as it is, whatever is saved, published or pinned. Pods are
                  still brought to that target.
                type: boolean
            required:
            - trainer
            - rollouts
            type: object
            description: What should be served, and where.
          status:
            properties:
              observedGeneration:
                default: -1
                description: The generation of the spec that this status describes.
                type: integer
              target:
                properties:
                  name:
                    description: The version's name.
                    type: string
                  digest:
                    description: Covers tensor names, dtypes, shapes and bytes.
                    type: string
                  sequence:
                    description: Rises by one each time the target changes.
                    type: integer
                  adapter:
                    type: string
                    description: If it is a LoRA adapter, the name by which requests ask for it.
                  base:
                    properties:
                      name:
                        description: The version's name.
                        type: string
                      digest:
                        description: Its digest.
                        type: string
                    required:
                    - name
                    - digest
                    type: object
                    description: The whole version beneath an adapter. With none, it lies on the pods'
                      boot weights.
                required:
                - name
                - digest
                - sequence
                type: object
                description: The version that pods should serve.
              current:
                properties:
                  name:
                    description: The version's name.
                    type: string
                  digest:
                    description: Covers tensor names, dtypes, shapes and bytes.
                    type: string
                  sequence:
                    description: Rises by one each time the target changes.
                    type: integer
                  adapter:
                    type: string
                    description: If it is a LoRA adapter, the name by which requests ask for it.
                  base:
                    properties:
                      name:
                        description: The version's name.
                        type: string
                      digest:
                        description: Its digest.
                        type: string
                    required:
                    - name
                    - digest
                    type: object
                    description: The whole version beneath an adapter. With none, it lies on the pods'
                      boot weights.
                required:
                - name
                - digest
                - sequence
                type: object
                description: The last version that every replica served.
              replicas:
                default: 0
                description: Rollout pods found.
                type: integer
              updatedReplicas:
                default: 0
                description: Those that serve the target.
                type: integer
              lagging:
                default: []
                description: Up to 20 pods that are behind or in trouble, those with a problem first.
                items:
                  properties:
                    pod:
                      description: The pod's name.
                      type: string
                    phase:
                      description: Where it stands.
                      enum:
                      - Starting
                      - Forking
                      - Waiting
                      - Joining
                      - Updating
                      - Refused
                      - Failed
                      type: string
                    since:
                      description: When it entered this phase.
                      format: date-time
                      type: string
                    reason:
                      type: string
                      description: What holds it up.
                    message:
                      type: string
                      description: The cause, in words.
                  required:
                  - pod
                  - phase
                  - since
                  type: object
                type: array
              history:
                default: []
                description: The last 10 updates, oldest first.
                items:
                  properties:
                    attempt:
                      description: The attempt's number.
                      type: integer
                    version:
                      description: The version's name.
                      type: string
                    pods:
                      description: Pods in the group, or that were relayed to together.
                      type: integer
                    outcome:
                      description: The worst outcome among those pods.
                      enum:
                      - Updated
                      - Refused
                      - Untouched
                      - Failed
                      type: string
                    evidence:
                      enum:
                      - Checksummed
                      - Labelled
                      - Acknowledged
                      type: string
                      description: The weakest evidence among the updated pods.
                    bytes:
                      description: Bytes sent. In Relay, the sum of what the pods received.
                      type: integer
                    seconds:
                      description: From the first check to the last resume.
                      type: number
                    longestPause:
                      description: Seconds for which the slowest updated pod was paused.
                      type: number
                  required:
                  - attempt
                  - version
                  - pods
                  - outcome
                  - bytes
                  - seconds
                  - longestPause
                  type: object
                type: array
              attempt:
                default: 0
                description: The number of the last command. Jobs refuse any that is not newer.
                type: integer
              job:
                properties:
                  pod:
                    description: The trainer pod.
                    type: string
                  container:
                    description: Its UID and container id.
                    type: string
                  port:
                    description: The job's port.
                    type: integer
                required:
                - pod
                - container
                - port
                type: object
                description: Where the job runs.
              groups:
                default: []
                description: The process groups, and the ports leased to them.
                items:
                  properties:
                    id:
                      description: The attempt that formed the group.
                      type: integer
                    port:
                      description: The port at which its members meet.
                      type: integer
                    pods:
                      description: Its members.
                      items:
                        type: string
                      type: array
                    update:
                      type: integer
                      description: The attempt that is updating it. If the job is lost meanwhile, these
                        pods are in doubt.
                    adapterOnly:
                      type: boolean
                      description: Whether that update leaves the weights beneath an adapter alone.
                  required:
                  - id
                  - port
                  - pods
                  type: object
                type: array
              relays:
                default: []
                description: The Relay updates that are running.
                items:
                  properties:
                    update:
                      description: The attempt. If a pod's job is lost meanwhile, that pod is in doubt.
                      type: integer
                    pods:
                      description: Those that have not finished it.
                      items:
                        type: string
                      type: array
                    adapterOnly:
                      type: boolean
                      description: Whether it leaves the weights beneath an adapter alone.
                  required:
                  - update
                  - pods
                  type: object
                type: array
              forks:
                default: []
                description: The pods that are forking from a seed.
                items:
                  properties:
                    pod:
                      description: The new pod.
                      type: string
                    seed:
                      description: The pod that it copies.
                      type: string
                    ports:
                      description: On the seed, one for each rank.
                      items:
                        type: integer
                      type: array
                  required:
                  - pod
                  - seed
                  - ports
                  type: object
                type: array
              conditions:
                default: []
                description: Ready, Reconciling and Stalled are as kstatus reads them.
                items:
                  properties:
                    type:
                      description: Ready, Reconciling, Stalled or SourceReady.
                      type: string
                    status:
                      description: Whether it holds.
                      enum:
                      - 'True'
                      - 'False'
                      type: string
                    reason:
                      description: Why, as one word.
                      type: string
                    message:
                      description: Why, in words.
                      type: string
                    lastTransitionTime:
                      description: When the status last changed.
                      format: date-time
                      type: string
                    observedGeneration:
                      description: The generation that it describes.
                      type: integer
                  required:
                  - type
                  - status
                  - reason
                  - message
                  - lastTransitionTime
                  - observedGeneration
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
            type: object
            default:
              observedGeneration: -1
              replicas: 0
              updatedReplicas: 0
              attempt: 0
            description: What is served.
        required:
        - spec
        type: object
        x-kubernetes-validations:
        - message: the name goes in a label, so at most 63 characters
          rule: size(self.metadata.name) <= 63

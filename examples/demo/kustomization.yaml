# What `make demo` applies. Its images exist only on the local cluster.
resources: [weightsync.yaml]
configMapGenerator:
  - name: demo-code
    files: [train.py, answer.py]
    options: {disableNameSuffixHash: true}

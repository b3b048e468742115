apiVersion: v2
name: weightsync
description: Gets model weights from trainers into running inference pods
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"

apiVersion: v2
name: longwatch
description: Kubernetes controllers that run on Temporal
type: application
version: 0.3.0
appVersion: 0.3.0
annotations:
  licenses: Apache-2.0

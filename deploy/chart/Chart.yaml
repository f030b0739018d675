apiVersion: v2
name: longwatch
description: Kubernetes controllers that run on Temporal
type: application
version: 0.2.0
appVersion: 0.2.0
annotations:
  licenses: Apache-2.0

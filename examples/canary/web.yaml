apiVersion: apps/v1
kind: Deployment
metadata:
  name: web
spec:
  replicas: 3
  selector:
    matchLabels: {app: web, track: stable}
  template:
    metadata:
      labels: {app: web, track: stable}
    spec:
      containers: [{name: web, image: "nginx:1.28"}]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: web-canary
  labels: {example.com/canary-of: web}
spec:
  selector:
    matchLabels: {app: web, track: canary}
  template:
    metadata:
      labels: {app: web, track: canary}
    spec:
      containers: [{name: web, image: "nginx:1.29"}]

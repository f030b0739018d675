apiVersion: example.com/v1
kind: Maintenance
metadata:
  name: kernel
spec:
  selector: {matchLabels: {}}
  image: registry.example.com/patch-kernel:6.12
  maxUnavailable: 1

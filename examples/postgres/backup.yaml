apiVersion: example.com/v1
kind: PgBackup
metadata:
  name: now
spec:
  cluster: db

apiVersion: example.com/v1
kind: PgCluster
metadata:
  name: db
spec:
  version: "17.9"
  backupSchedule: "0 3 * * *"
  servers:
    - {name: a, port: 15431, node: node-1}
    - {name: b, port: 15432, node: node-2}
    - {name: c, port: 15433, node: node-3}

apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: pgclusters.example.com
spec:
  group: example.com
  scope: Namespaced
  names: {kind: PgCluster, plural: pgclusters}
  versions:
    - name: v1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Primary, type: string, jsonPath: .status.primary}
        - {name: Versions, type: string, jsonPath: .status.versions}
      schema:
        openAPIV3Schema:
          type: object
          required: [spec]
          properties:
            metadata:
              type: object
              properties:
                # It becomes part of the names of backups.
                name: {type: string, maxLength: 63}
            spec:
              type: object
              required: [version, servers]
              properties:
                version:
                  description: A release in the worker's PG_RELEASES folder.
                  type: string
                  maxLength: 8
                  pattern: '^[0-9]+\.[0-9]+$'
                  x-kubernetes-validations:
                    - rule: self.split('.')[0] == oldSelf.split('.')[0]
                      message: only the minor version can change
                backupSchedule:
                  description: When to make a PgBackup, as a cron expression in UTC.
                  type: string
                servers:
                  description: The first begins as the primary. With three, one can restart while commits go on.
                  type: array
                  minItems: 3
                  maxItems: 9
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [name]
                  x-kubernetes-validations:
                    - {rule: self == oldSelf, message: the servers cannot change}
                  items:
                    type: object
                    required: [name, port, node]
                    properties:
                      name: {type: string, maxLength: 63, pattern: '^[a-z0-9-]+$'}
                      port: {type: integer, minimum: 1024, maximum: 65535}
                      node: {type: string, maxLength: 253, description: The Node that a switchover holds.}
            status:
              type: object
              properties:
                primary: {type: string}
                versions: {type: array, items: {type: string}}
                conditions:
                  type: array
                  items: {type: object, x-kubernetes-preserve-unknown-fields: true}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: pgbackups.example.com
spec:
  group: example.com
  scope: Namespaced
  names: {kind: PgBackup, plural: pgbackups}
  versions:
    - name: v1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Path, type: string, jsonPath: .status.path}
      schema:
        openAPIV3Schema:
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [cluster]
              properties:
                cluster: {type: string, description: A PgCluster in this namespace.}
            status:
              type: object
              properties:
                path: {type: string, description: The folder of the finished backup.}
                conditions:
                  type: array
                  items: {type: object, x-kubernetes-preserve-unknown-fields: true}

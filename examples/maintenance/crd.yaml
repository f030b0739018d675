apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: maintenances.example.com
spec:
  group: example.com
  scope: Cluster
  names: {kind: Maintenance, plural: maintenances}
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          required: [spec]
          properties:
            metadata:
              type: object
              properties:
                # It becomes part of an annotation's name.
                name: {type: string, maxLength: 52}
            spec:
              type: object
              required: [selector, image]
              properties:
                selector:
                  description: A label selector for the nodes.
                  type: object
                  required: [matchLabels]
                  properties:
                    matchLabels: {type: object, additionalProperties: {type: string}}
                image:
                  description: Runs once on each drained node, as a privileged Job. It must hold nsenter.
                  type: string
                  minLength: 1
                maxUnavailable:
                  description: How many nodes may be under maintenance at once. It is also the size of a batch.
                  type: integer
                  minimum: 1
                  default: 1
                approvedBatches:
                  description: How many batches may start. Nodes form batches in the order of their names.
                  type: integer
                  minimum: 0
                  default: 1

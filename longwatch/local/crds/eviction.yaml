# For the cordon and surge controllers.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: evictionautoscalers.eviction-autoscaler.azure.com
spec:
  group: eviction-autoscaler.azure.com
  scope: Namespaced
  names: {kind: EvictionAutoScaler, plural: evictionautoscalers}
  versions:
    - name: v1
      served: true
      storage: true
      subresources: {status: {}}
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              required: [targetKind, targetName]
              properties:
                targetKind: {type: string}
                targetName: {type: string}
                lastEviction: &eviction
                  type: object
                  properties:
                    podName: {type: string}
                    evictionTime: {type: string, format: date-time}
            status:
              type: object
              required: [minReplicas, deploymentGeneration]
              properties:
                minReplicas: {type: integer, format: int32}
                deploymentGeneration: {type: integer, format: int64}
                lastEviction: *eviction
                pdbFloorPinned: {type: boolean}
                conditions:
                  type: array
                  items:
                    type: object
                    required: [type, status, lastTransitionTime, reason, message]
                    properties:
                      type: {type: string, maxLength: 316}
                      status: {type: string, enum: ["True", "False", Unknown]}
                      lastTransitionTime: {type: string, format: date-time}
                      reason: {type: string, minLength: 1, maxLength: 1024, pattern: "^[A-Za-z]([A-Za-z0-9_,:]*[A-Za-z0-9_])?$"}
                      message: {type: string, maxLength: 32768}
                      observedGeneration: {type: integer, format: int64, minimum: 0}

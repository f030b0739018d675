# What the clusterprofile controller writes.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: clusterprofiles.multicluster.x-k8s.io
spec:
  group: multicluster.x-k8s.io
  scope: Namespaced
  names: {kind: ClusterProfile, plural: clusterprofiles}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: {status: {}}
      schema:
        openAPIV3Schema:
          type: object
          required: [spec]
          properties:
            spec: &spec
              type: object
              required: [clusterManager]
              properties:
                displayName: {type: string}
                clusterManager:
                  type: object
                  required: [name]
                  x-kubernetes-validations: [{rule: self == oldSelf, message: cannot be changed}]
                  properties:
                    name: {type: string}
            status:
              type: object
              properties:
                version: &version
                  type: object
                  properties:
                    kubernetes: {type: string}
                properties:
                  type: array
                  items: &property
                    type: object
                    required: [name, value]
                    properties:
                      name: {type: string, minLength: 1, maxLength: 253}
                      value: {type: string, minLength: 1, maxLength: 1024}
                      lastObservedTime: {type: string, format: date-time}
                accessProviders: &providers
                  type: array
                  items:
                    type: object
                    required: [name]
                    properties:
                      name: {type: string}
                      cluster: {type: object, required: [server], x-kubernetes-preserve-unknown-fields: true}
                credentialProviders: *providers
                conditions:
                  type: array
                  items: &condition
                    type: object
                    required: [type, status, lastTransitionTime, reason, message]
                    properties:
                      type: {type: string, maxLength: 316}
                      status: {type: string, enum: ["True", "False", Unknown]}
                      lastTransitionTime: {type: string, format: date-time}
                      reason: {type: string, minLength: 1, maxLength: 1024, pattern: "^[A-Za-z]([A-Za-z0-9_,:]*[A-Za-z0-9_])?$"}
                      message: {type: string, maxLength: 32768}
                      observedGeneration: {type: integer, format: int64, minimum: 0}
    # This version has no credentialProviders, and refuses two list entries with one key.
    - name: v1alpha2
      served: true
      storage: false
      subresources: {status: {}}
      schema:
        openAPIV3Schema:
          type: object
          required: [spec]
          properties:
            spec: *spec
            status:
              type: object
              properties:
                version: *version
                properties: {type: array, items: *property, x-kubernetes-list-type: map, x-kubernetes-list-map-keys: [name]}
                accessProviders: *providers
                conditions: {type: array, items: *condition, x-kubernetes-list-type: map, x-kubernetes-list-map-keys: [type]}

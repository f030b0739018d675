# For the cloudmap controller. Fields that only App Mesh reads are kept but not checked.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: virtualnodes.appmesh.k8s.aws
spec:
  group: appmesh.k8s.aws
  scope: Namespaced
  names: {kind: VirtualNode, plural: virtualnodes, categories: [all]}
  versions:
    - name: v1beta2
      served: true
      storage: true
      subresources: {status: {}}
      schema:
        openAPIV3Schema:
          type: object
          x-kubernetes-preserve-unknown-fields: true
          properties:
            spec:
              type: object
              x-kubernetes-preserve-unknown-fields: true
              properties:
                awsName: {type: string}
                meshRef:
                  type: object
                  required: [name, uid]
                  properties:
                    name: {type: string}
                    uid: {type: string}
                podSelector:
                  type: object
                  x-kubernetes-map-type: atomic
                  properties:
                    matchLabels: {type: object, additionalProperties: {type: string}}
                    matchExpressions:
                      type: array
                      items:
                        type: object
                        required: [key, operator]
                        properties:
                          key: {type: string}
                          operator: {type: string}
                          values: {type: array, items: {type: string}}
                listeners:
                  type: array
                  minItems: 0
                  items:
                    type: object
                    required: [portMapping]
                    x-kubernetes-preserve-unknown-fields: true
                    properties:
                      portMapping:
                        type: object
                        required: [port, protocol]
                        properties:
                          port: {type: integer, format: int64, minimum: 1, maximum: 65535}
                          protocol: {type: string, enum: [grpc, http, http2, tcp]}
                serviceDiscovery:
                  type: object
                  properties:
                    dns:
                      type: object
                      required: [hostname]
                      properties:
                        hostname: {type: string}
                    awsCloudMap:
                      type: object
                      required: [namespaceName, serviceName]
                      properties:
                        namespaceName: {type: string, minLength: 1, maxLength: 1024}
                        serviceName: {type: string, minLength: 1, maxLength: 1024}
                        attributes:
                          type: array
                          items:
                            type: object
                            required: [key, value]
                            properties:
                              key: {type: string, minLength: 1, maxLength: 255}
                              value: {type: string, minLength: 1, maxLength: 1024}
            status: {type: object, x-kubernetes-preserve-unknown-fields: true}

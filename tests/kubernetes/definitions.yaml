# Just the fields of these two kinds that the manifests and the router use. A strict dry run refuses any other.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: inferencepools.inference.networking.k8s.io
  annotations: {api-approved.kubernetes.io: "unapproved, for tests"}
spec:
  group: inference.networking.k8s.io
  names: {kind: InferencePool, plural: inferencepools}
  scope: Namespaced
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              required: [selector, targetPorts, endpointPickerRef]
              properties:
                selector:
                  type: object
                  properties:
                    matchLabels: {type: object, additionalProperties: {type: string}}
                targetPorts:
                  type: array
                  minItems: 1
                  maxItems: 8
                  items: &port
                    type: object
                    required: [number]
                    properties:
                      number: {type: integer, minimum: 1, maximum: 65535}
                appProtocol: {type: string, enum: [http, kubernetes.io/h2c], default: http}
                endpointPickerRef:
                  type: object
                  required: [name, port]
                  properties:
                    name: {type: string}
                    port: *port
                    failureMode: {type: string, enum: [FailOpen, FailClose]}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: httproutes.gateway.networking.k8s.io
  annotations: {api-approved.kubernetes.io: "unapproved, for tests"}
spec:
  group: gateway.networking.k8s.io
  names: {kind: HTTPRoute, plural: httproutes}
  scope: Namespaced
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              properties:
                parentRefs: &references
                  type: array
                  items:
                    type: object
                    required: [name]
                    properties: {group: &text {type: string}, kind: *text, name: *text, namespace: *text}
                rules:
                  type: array
                  items:
                    type: object
                    properties:
                      backendRefs: *references
                      timeouts: {type: object, properties: {request: *text}}
                      matches:
                        type: array
                        items:
                          type: object
                          properties:
                            path: {type: object, properties: {type: *text, value: *text}}

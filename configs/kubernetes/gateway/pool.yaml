# Written from the Helm chart by scripts/kubernetes/manifests.py.
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: replicas
spec:
  parentRefs:
    - name: "inference"  # your Gateway
  rules:
    - matches:
        - path: {type: PathPrefix, value: /v1}
      backendRefs:
        - {group: inference.networking.k8s.io, kind: InferencePool, name: replicas}
      timeouts: {request: 0s}  # none, as a stream may last for minutes
---
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: replicas
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: adp-router, app.kubernetes.io/component: replica}
  targetPorts:
    - number: 8080
  endpointPickerRef:
    name: picker
    port: {number: 9002}
    failureMode: FailClose  # a request that went round the picker would have no tenant's check and no salt

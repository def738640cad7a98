# Written from the Helm chart by scripts/kubernetes/manifests.py.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: picker
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: adp-router, app.kubernetes.io/component: picker}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: picker
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: follow-pool
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - apiGroups: [inference.networking.k8s.io]
    resources: [inferencepools]
    resourceNames: [replicas]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: picker-finds-pods
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: follow-pool}
subjects:
  - {kind: ServiceAccount, name: picker}
---
apiVersion: v1
kind: Service
metadata:
  name: picker
spec:
  selector: {app.kubernetes.io/name: adp-router, app.kubernetes.io/component: picker}
  ports:
    - name: grpc-extproc
      port: 9002
      targetPort: extproc
      appProtocol: kubernetes.io/h2c
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: picker
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app.kubernetes.io/name: adp-router, app.kubernetes.io/component: picker}
  template:
    metadata:
      labels: {app.kubernetes.io/name: adp-router, app.kubernetes.io/component: picker}
    spec:
      serviceAccountName: picker
      terminationGracePeriodSeconds: 320  # the preStop sleep, timeouts.drain, and some more
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: adp-router, app.kubernetes.io/component: picker}
      containers:
        - name: router
          image: adp-router
          ports:
            - {name: extproc, containerPort: 9002}
            - {name: admin, containerPort: 8081}
          env:
            - {name: PEER_TOKEN, valueFrom: {secretKeyRef: {name: "tokens", key: peer}}}
            - {name: READ_TOKEN, valueFrom: {secretKeyRef: {name: "tokens", key: read}}}
            - {name: ADMIN_TOKEN, valueFrom: {secretKeyRef: {name: "tokens", key: admin}}}
            - {name: HF_TOKEN, valueFrom: {secretKeyRef: {name: "hub", key: token, optional: true}}}
          startupProbe: {httpGet: {path: /healthz, port: admin}, periodSeconds: 2, failureThreshold: 90}
          livenessProbe: {httpGet: {path: /healthz, port: admin}, timeoutSeconds: 5, failureThreshold: 6}
          readinessProbe: {httpGet: {path: /readyz, port: admin}, periodSeconds: 2, timeoutSeconds: 2}
          lifecycle:
            preStop: {sleep: {seconds: 10}}  # until those who send to the pod have heard that it is going
          # A limit on CPU would throttle the router, and make probes miss their deadline.
          resources:
            limits:
              memory: 3Gi
            requests:
              cpu: "1"
              memory: 1Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/adp-router, readOnly: true}
            - {name: scratch, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: picker}}
        - {name: scratch, emptyDir: {sizeLimit: 1Gi}}

# Written from the Helm chart by scripts/kubernetes/manifests.py.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: front
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: adp-router, app.kubernetes.io/component: front}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: front
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: find-pods
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: front-finds-pods
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: find-pods}
subjects:
  - {kind: ServiceAccount, name: front}
---
apiVersion: v1
kind: Service
metadata:
  name: front
spec:
  type: ClusterIP
  selector: {app.kubernetes.io/name: adp-router, app.kubernetes.io/component: front}
  ports:
    - {name: http, port: 80, targetPort: http}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: front
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app.kubernetes.io/name: adp-router, app.kubernetes.io/component: front}
  template:
    metadata:
      labels: {app.kubernetes.io/name: adp-router, app.kubernetes.io/component: front}
    spec:
      serviceAccountName: front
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
            matchLabels: {app.kubernetes.io/name: adp-router, app.kubernetes.io/component: front}
      containers:
        - name: router
          image: adp-router
          ports:
            - {name: http, containerPort: 8080}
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
        - {name: config, configMap: {name: front}}
        - {name: scratch, emptyDir: {sizeLimit: 1Gi}}

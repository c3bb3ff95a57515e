# Stateless replicas. The Secret "epaup-backends" has EPAUP_CATALOG, PGPASSWORD, EPAUP_BLOBS and AWS_*.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: epaup-transmitter
spec:
  replicas: 3
  selector:
    matchLabels: {app: epaup-transmitter}
  template:
    metadata:
      labels: {app: epaup-transmitter}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: epaup-transmitter}
      containers:
        - name: transmitter
          image: epaup
          command: [epaup-tx, serve, --replica, --listen=0.0.0.0:7443, --metrics=0.0.0.0:9090]
          envFrom:
            - secretRef: {name: epaup-backends}
          ports:
            - {name: grpc, containerPort: 7443}
            - {name: metrics, containerPort: 9090}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 500m, memory: 1Gi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: uploads, mountPath: /var/lib/epaup}
      volumes:
        - name: uploads
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: epaup-transmitter
spec:
  selector: {app: epaup-transmitter}
  ports:
    - {name: tls, port: 7443, targetPort: grpc}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: epaup-transmitter
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: epaup-transmitter}

# vLLM with the receiver beside it. The Secret "epaup-receiver" has EPAUP_INVITE and EPAUP_API_KEY.
# Requests come in through the receiver. vLLM, whose API can load any adapter, stays on loopback.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
spec:
  replicas: 2
  selector:
    matchLabels: {app: vllm}
  template:
    metadata:
      labels: {app: vllm}
    spec:
      terminationGracePeriodSeconds: 45 # The receiver's preStop and --stop-grace, and time to exit.
      automountServiceAccountToken: false
      enableServiceLinks: false # A Service named "vllm" would set VLLM_PORT, which vLLM reads.
      securityContext:
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: vllm
          image: vllm/vllm-openai:v0.32.0
          command: [vllm, serve, HuggingFaceTB/SmolLM2-135M-Instruct]
          args:
            - --host=127.0.0.1
            - --enable-lora
            - --max-lora-rank=64
            - --max-loras=4
            - --max-cpu-loras=34
          env:
            - {name: VLLM_ALLOW_RUNTIME_LORA_UPDATING, value: "True"}
          # Inside the container, since the kubelet cannot reach its loopback.
          startupProbe:
            exec:
              command: [python3, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]
            timeoutSeconds: 5
            failureThreshold: 180 # Half an hour, to download and load the model.
          livenessProbe:
            exec:
              command: [python3, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]
            timeoutSeconds: 10
            failureThreshold: 6
          # Both containers are signalled at once. vLLM must outlive the receiver's last answer.
          lifecycle:
            preStop:
              exec:
                command: [sleep, "35"]
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: store, mountPath: /store, readOnly: true}
            - {name: shared-memory, mountPath: /dev/shm}
        - name: receiver
          image: epaup
          command:
            - epaup-rx
            - serve
            - --store=/store/epaup
            - --engine=vllm=http://127.0.0.1:8000
            - --listen=0.0.0.0:8080
            - --metrics=0.0.0.0:9090
            - --stop-grace=25
          envFrom:
            - secretRef: {name: epaup-receiver}
          ports:
            - {name: http, containerPort: 8080}
            - {name: metrics, containerPort: 9090}
          # Requests keep coming until every node has heard that the pod is going.
          lifecycle:
            preStop:
              exec:
                command: [sleep, "5"]
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 250m, memory: 256Mi}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: store, mountPath: /store}
            - {name: scratch, mountPath: /var/lib/epaup, subPath: home}
            - {name: scratch, mountPath: /tmp, subPath: tmp}
      volumes:
        - name: store
          emptyDir: {}
        - name: scratch
          emptyDir: {}
        - name: shared-memory
          emptyDir: {medium: Memory}
---
apiVersion: v1
kind: Service
metadata:
  name: vllm
spec:
  selector: {app: vllm}
  ports:
    - {name: http, port: 80, targetPort: http}

apiVersion: apps/v1
kind: Deployment
metadata:
  name: engine
  labels: {app: engine}
spec:
  selector:
    matchLabels: {app: engine}
  template:
    metadata:
      labels: {app: engine, kvferry/peer: "true"}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9400"}
    spec:
      runtimeClassName: nvidia
      # CUDA refuses a handle from a process with the same PID number, as two containers' first
      # processes would have. A pod's containers already share their IPC namespace.
      shareProcessNamespace: true
      # The most that the engine's preStop hook and its own shutdown may take. An idle pod goes at once.
      terminationGracePeriodSeconds: 120
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        # The sockets' group.
        supplementalGroups: [65532]
      initContainers:
        - name: kvferry
          image: kvferry:0.1.0
          restartPolicy: Always
          args: [serve]
          # Variables and not flags, so that `kubectl exec ... kvferry doctor` has the same settings.
          envFrom:
            - configMapRef: {name: kvferry}
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - {name: KVFERRY_LISTEN, value: "[$(POD_IP)]:7400"}
            - {name: KVFERRY_METRICS, value: "[$(POD_IP)]:9400"}
            # A GPU is granted to one container only. The sidecar sees them all through the runtime
            # class, and opens only those of the pools that attach. ../components has other ways.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: "compute,utility"}
          ports:
            - {name: peers, containerPort: 7400}
            - {name: metrics, containerPort: 9400}
          startupProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 1
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            failureThreshold: 1
          livenessProbe:
            httpGet: {path: /livez, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 3
            # A wedged sidecar cannot drain, and its engines wait for their pages until it has exited.
            terminationGracePeriodSeconds: 1
          resources:
            requests: {cpu: "2", memory: 1Gi}
            limits: {rdma/ib: 1}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            runAsGroup: 65532
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
            # RDMA locks the staging in memory.
            capabilities: {drop: [ALL], add: [IPC_LOCK]}
          volumeMounts:
            - {name: socket, mountPath: /run/kvferry}
            # `doctor` and `bench` make sockets here. The image's capability hides TMPDIR from them.
            - {name: tmp, mountPath: /tmp}
      containers:
        - name: engine
          image: kvferry-vllm:0.1.0
          command: [vllm, serve, $(MODEL), --port, $(HTTP_PORT)]
          args:
            - --kv-transfer-config
            - >-
              {"kv_connector": "KvFerryConnector", "kv_connector_module_path": "kvferry.vllm",
              "kv_role": "$(KV_ROLE)", "kv_load_failure_policy": "recompute",
              "kv_connector_extra_config": {"socket": "/run/kvferry/kvferry.sock", "reuse": $(KV_REUSE)}}
          env:
            - {name: MODEL, value: HuggingFaceTB/SmolLM2-135M-Instruct}
            - {name: KV_ROLE, value: kv_producer}
            # ../components/cache turns it on.
            - {name: KV_REUSE, value: "false"}
            - {name: HTTP_PORT, value: "8000"}
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
          lifecycle:
            # The pages are the engine's, and Kubernetes stops it before its sidecar. So it stays for
            # the requests that it has taken, and until their leases have ended.
            preStop:
              exec:
                command: [kvferry, drain, --socket, /run/kvferry/kvferry.sock, --wait]
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: socket, mountPath: /run/kvferry}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: socket, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory}}
---
apiVersion: v1
kind: Service
metadata:
  name: engine
spec:
  selector: {app: engine}
  ports:
    - {name: http, port: 8000, targetPort: http}

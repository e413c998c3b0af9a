# vllm-router in front of the CacheNamespace `chat`, so that a conversation stays on the pod that holds its
# cache. Callers use the Service `chat-router`. docs/guides/replicas.md gives the reason for each flag.
apiVersion: v1
kind: Service
metadata:
  name: chat-router
spec:
  selector: {app.kubernetes.io/name: chat-router}
  ports: [{name: http, port: 8000}]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: chat-router
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: chat-router}
  template:
    metadata:
      labels: {app.kubernetes.io/name: chat-router}
    spec:
      serviceAccountName: chat-router
      enableServiceLinks: false
      terminationGracePeriodSeconds: 135
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: router
          image: vllm-router:0.1.17
          command: [vllm-router]
          args:
            - --host=127.0.0.1
            - --port=30000
            - --policy=consistent_hash
            - --disable-retries
            - --disable-circuit-breaker
            - --log-level=error
            - --max-payload-size=67108864
            - --worker-startup-check-interval=1
            - --health-check-interval-secs=5
            - --service-discovery
            - --service-discovery-namespace=$(NAMESPACE)
            - --service-discovery-port=8000
            - --selector
            - kvscope.dev/cache-namespace=chat
            - kvscope.dev/serving=true
          env:
            - name: NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
          resources:
            requests: {cpu: 100m, memory: 128Mi}
          lifecycle:
            preStop: {sleep: {seconds: 10}}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
        - name: guard
          image: vllm-router:0.1.17
          command: [haproxy, -db, -n, "4096", -f, /etc/guard/haproxy.cfg]
          env:
            - {name: LISTEN, value: ":8000"}
            - {name: ROUTER, value: "127.0.0.1:30000"}
            - name: NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - {name: SERVICE, value: "chat.$(NAMESPACE).svc.cluster.local:8000"}
          ports: [{name: http, containerPort: 8000}]
          readinessProbe:
            httpGet: {path: /readiness, port: http}
            periodSeconds: 2
          resources:
            requests: {cpu: 50m, memory: 64Mi}
          # SIGUSR1 lets the requests in flight end; SIGTERM would cut them.
          lifecycle:
            preStop:
              exec:
                command: [sh, -c, "sleep 5; kill -USR1 1; sleep 120"]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts: [{name: guard, mountPath: /etc/guard}]
      volumes:
        - name: guard
          configMap: {name: chat-router}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: chat-router
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: chat-router
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: chat-router
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: chat-router}
subjects: [{kind: ServiceAccount, name: chat-router}]

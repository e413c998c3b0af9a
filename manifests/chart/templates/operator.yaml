apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "kvscope.metadata" . | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
  selector:
    matchLabels:
      {{- include "kvscope.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "kvscope.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: kvscope-operator
      # A Service named kvscope-something would otherwise set KVSCOPE_* variables.
      enableServiceLinks: false
      securityContext:
        {{- toYaml .Values.podSecurityContext | nindent 8 }}
      {{- range $field := list "imagePullSecrets" "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
      {{- with index $.Values $field }}
      {{- dict $field . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "kvscope.selector" . | nindent 14 }}
      containers:
        - name: operator
          image: {{ include "kvscope.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [kvscope, operator]
          env:
            - name: KVSCOPE_OPERATOR_NAMESPACE
              valueFrom:
                fieldRef:
                  fieldPath: metadata.namespace
            # No host means every address, of IPv4 and IPv6.
            - name: KVSCOPE_HTTP_ADDRESS
              value: ":8080"
            {{- with .Values.watchNamespaces }}
            - name: KVSCOPE_WATCH_NAMESPACES
              value: {{ join "," . | quote }}
            {{- end }}
            {{- with .Values.settings }}
            - name: KVSCOPE_RUNTIME_IMAGE
              value: {{ .runtimeImage | default (include "kvscope.image" $) | quote }}
            {{- with .engineImage }}
            - name: KVSCOPE_ENGINE_IMAGE
              value: {{ . | quote }}
            {{- end }}
            {{- with .routerImage }}
            - name: KVSCOPE_ROUTER_IMAGE
              value: {{ . | quote }}
            {{- end }}
            - name: KVSCOPE_ALLOWED_ENDPOINTS
              value: {{ join "," .allowedEndpoints | quote }}
            {{- with .plainHttpRegistries }}
            - name: KVSCOPE_PLAIN_HTTP_REGISTRIES
              value: {{ join "," . | quote }}
            {{- end }}
            - name: KVSCOPE_RESYNC_SECONDS
              value: {{ .resyncSeconds | quote }}
            - name: KVSCOPE_LOG_FORMAT
              value: {{ .logFormat }}
            - name: KVSCOPE_LOG_LEVEL
              value: {{ .logLevel }}
            {{- end }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - name: metrics
              containerPort: 8080
          startupProbe:
            httpGet: {path: /livez, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 5
          # Fails when a watch has stopped announcing changes.
          livenessProbe:
            httpGet: {path: /livez, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: tmp
              mountPath: /tmp
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: tmp
          emptyDir:
            sizeLimit: 256Mi
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- if gt (int .Values.replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "kvscope.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "kvscope.selector" . | nindent 6 }}
{{- end }}

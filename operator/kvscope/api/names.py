"""The labels and annotations that users and the operator share."""

GROUP = "kvscope.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"

# Set by users.
WATCH = f"{GROUP}/watch"
RECONCILE = f"{GROUP}/reconcile"
ROTATE = f"{GROUP}/rotate"
APPROVE = f"{GROUP}/approve"

# Set by a client-side `kubectl apply`.
LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"

# Set by the operator, on what it creates.
MANAGED_BY = "app.kubernetes.io/managed-by"
MANAGER = "kvscope"
CACHE_NAMESPACE = f"{GROUP}/cache-namespace"
IDENTITY = f"{GROUP}/identity"
SERVING = f"{GROUP}/serving"
JOB = f"{GROUP}/job"
ROUTER = f"{GROUP}/router"
BARRED = f"{GROUP}/barred"
POD_GROUP = f"{GROUP}/group"
WORKER = f"{GROUP}/worker"
LEADER_ADDRESS = f"{GROUP}/leader-address"
ROLLOUT = f"{GROUP}/rollout"
APPLIED = f"{GROUP}/applied"
BUNDLE_SERIAL = f"{GROUP}/bundle-serial"

# The values of `WATCH`. Only the first can be referenced, so no spec can name a bundle.
WATCH_USER = "true"
WATCH_BUNDLE = "bundle"

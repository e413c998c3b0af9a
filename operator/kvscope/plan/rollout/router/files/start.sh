# Runs HAProxy, reloads it when the certificate is renewed, and lets open requests end when the pod stops.
set -eu

case $KVSCOPE_POD_ADDRESS in
  *:*) export FAMILY=ipv6 LISTEN="${KVSCOPE_LISTEN_ADDRESS:-::}" ;;
  *) export FAMILY=ipv4 LISTEN="${KVSCOPE_LISTEN_ADDRESS:-0.0.0.0}" ;;
esac
# HAProxy's resolver has no search list.
domain=$(sed -n 's/^search.* svc\.\([^ ]*\).*/\1/p' /etc/resolv.conf)
export DOMAIN="svc.${domain:-cluster.local}"

certificates() {
  [ -n "${KVSCOPE_TLS_DIR:-}" ] || return 0
  for file in "$KVSCOPE_TLS_DIR"/*.crt; do cat "$file" && echo; done
}

# The pods present the router's own certificate, so they are held to its first name.
configure() {
  loaded=$(certificates)
  echo global >"$HOME/names.cfg"
  [ -n "${KVSCOPE_TLS_DIR:-}" ] || return 0
  { echo "$loaded"; cat /etc/ssl/certs/ca-certificates.crt; } >"$HOME/trusted.pem"
  name=$(openssl x509 -in "$KVSCOPE_TLS_DIR/tls.crt" -noout -ext subjectAltName |
    grep -o 'DNS:[-*.[:alnum:]]*' | head -n 1)
  if [ -z "$name" ]; then
    echo "tls.crt of service.tls has no DNS name among its subjectAltNames; add the Service's" >&2
    return 1
  fi
  echo "  setenv POD_NAME ${name#DNS:}" >>"$HOME/names.cfg"
}

configure
haproxy -W -db -f "$HOME/names.cfg" -f "$KVSCOPE_ROUTER_DIR/haproxy.cfg" &
proxy=$!
# The image's stop signal is USR1. To HAProxy itself, TERM would mean cutting every stream.
trap 'kill -USR1 $proxy' TERM USR1
while kill -0 $proxy 2>/dev/null; do
  sleep 1
  if [ "$(certificates)" != "$loaded" ] && configure; then kill -USR2 $proxy; fi
done
wait $proxy

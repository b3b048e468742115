# Sourced by every script here. The lab is one folder that holds the tools, engines and models;
# nothing is installed on the host.
HACK=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
REPO=$(dirname "$HACK")
export WEIGHTSYNC_LAB=${WEIGHTSYNC_LAB:-${XDG_CACHE_HOME:-$HOME/.cache}/weightsync-lab}
LAB=$WEIGHTSYNC_LAB
RUNTIME=$LAB/runtime # what pods can see
STATE=$LAB/state     # the running cluster's keys, data and logs

fail() {
  echo "error: $*" >&2
  exit 1
}

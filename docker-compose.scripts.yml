# Lets skills' scripts run. docs/scripts.md says what this costs.
#
#   docker compose -f docker-compose.yml -f docker-compose.scripts.yml up --detach

x-sandbox: &sandbox
  cap_drop: [ALL]  # bubblewrap needs none.
  security_opt:
    - no-new-privileges:true
    - seccomp=unconfined  # Docker's filter refuses to make namespaces.
    - apparmor=unconfined  # Its profile refuses mounts.
    - systempaths=unconfined  # A new /proc cannot be mounted while parts of the old are masked.

services:
  web: *sandbox
  worker: *sandbox

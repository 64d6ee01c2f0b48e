type      = "host"
name      = "database"
plugin_id = "mkdir"

# A job's volume block must ask for one of these pairs.
capability {
  access_mode     = "single-node-single-writer"
  attachment_mode = "file-system"
}

parameters {
  mode = "0700"
}

# Without node_id, the servers choose a node that meets the constraints.
# node_pool = "default"
# constraint {
#   attribute = "${meta.disk}"
#   value     = "ssd"
# }

# mkdir sets no size. Other plugins may.
# capacity_min = "10GiB"
# capacity_max = "20GiB"

# `volume register` needs a node and a path that exists, and no plugin_id.
# node_id   = "9c1e0d7a-5b1f-4c57-8d0e-3f6a2b7c4e91"
# host_path = "/srv/database"

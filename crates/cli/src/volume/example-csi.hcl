type      = "csi"
id        = "database"
name      = "database"
plugin_id = "ebs"

# A larger capacity_min later makes the volume grow.
capacity_min = "10GiB"
capacity_max = "20GiB"

# A job's volume block must ask for one of these pairs.
capability {
  access_mode     = "single-node-writer"
  attachment_mode = "file-system"
}

mount_options {
  fs_type     = "ext4"
  mount_flags = ["noatime"]
}

# The plugin's manual says which of these it takes.
# parameters { type = "gp3" }
# secrets { password = "xyzzy" }

# topology_request {
#   required {
#     topology {
#       segments { rack = "R1" }
#     }
#   }
# }

# `volume create` can start from a snapshot or from another volume.
# snapshot_id = "snap-12345"
# clone_id    = "vol-12345"

# `volume register` needs the plugin's ID of a volume that exists.
# external_id = "vol-12345"
# context { endpoint = "192.0.2.7:9425" }

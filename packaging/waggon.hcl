# One machine as server and client, reachable only from itself.
# Every .hcl and .json file in this directory is read. /usr/share/doc/waggon/docs has the manual.

data_dir  = "/var/lib/waggon"
bind_addr = "127.0.0.1"

advertise {
  http = "127.0.0.1"
  rpc  = "127.0.0.1"
  serf = "127.0.0.1"
}

server {
  enabled          = true
  bootstrap_expect = 1
}

client {
  enabled = true
}

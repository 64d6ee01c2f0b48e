# Two tasks in one private network. It needs root, nft and busybox:
# sudo waggon dev examples/bridge.nomad.hcl
job "bridge" {
  group "web" {
    # Both copies listen on the same ports, because each has a network of its own.
    count = 2

    network {
      mode = "bridge"

      # Only this port can be reached at the host's address.
      port "http" { to = 8080 }
    }

    task "backend" {
      driver = "raw_exec"

      config {
        command = "busybox"
        args    = ["httpd", "-f", "-p", "127.0.0.1:9000", "-h", "local"]
      }

      template {
        destination = "local/index.html"
        data        = "Hello from {{ env `NOMAD_ALLOC_NAME` }}\n"
      }

      resources {
        cpu    = 20
        memory = 32
      }
    }

    # It passes each connection to the backend, on the loopback address that the two share.
    task "door" {
      driver = "raw_exec"

      config {
        command = "busybox"
        args    = ["nc", "-ll", "-p", "${NOMAD_PORT_http}", "-e", "busybox", "nc", "127.0.0.1", "9000"]
      }

      resources {
        cpu    = 20
        memory = 32
      }
    }
  }
}

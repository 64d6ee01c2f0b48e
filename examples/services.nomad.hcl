# Two web servers that are checked, and a task whose list of them follows the catalog.
#
#   waggon dev examples/services.nomad.hcl

job "services" {
  group "web" {
    count = 2

    network {
      port "http" {}
    }

    task "server" {
      driver = "raw_exec"

      config {
        command = "python3"
        args    = ["-m", "http.server", "--bind", "${NOMAD_IP_http}", "${NOMAD_PORT_http}"]
      }

      service {
        name     = "web"
        port     = "http"
        provider = "nomad"

        check {
          type     = "http"
          path     = "/"
          interval = "5s"
          timeout  = "2s"

          check_restart {
            limit = 3
            grace = "10s"
          }
        }
      }
    }
  }

  group "reader" {
    task "list" {
      driver = "raw_exec"

      config {
        command = "/bin/sh"
        args    = ["-c", "cat local/servers; exec sleep infinity"]
      }

      template {
        data        = <<-EOT
          {{ range nomadService "web" -}}
          web is at {{ .Address }}:{{ .Port }} ({{ .Health }})
          {{ end -}}
        EOT
        destination = "local/servers"
        splay       = "1s"
      }
    }
  }
}

# A web server in a Docker container. Run it with: waggon dev examples/container.nomad.hcl
job "container" {
  group "web" {
    network {
      # The task listens on 8080. The host's side is a free port.
      port "http" { to = 8080 }
    }

    task "server" {
      driver = "docker"

      # As a container's first process, this server does not hear the signal to stop.
      kill_timeout = "1s"

      config {
        image   = "busybox:1"
        command = "httpd"
        args    = ["-f", "-v", "-p", "${NOMAD_PORT_http}", "-h", "/local"]
        ports   = ["http"]
      }

      template {
        destination = "local/index.html"
        data        = <<-PAGE
          You asked {{ env "NOMAD_ADDR_http" }}, and I listen on {{ env "NOMAD_PORT_http" }}.
        PAGE
      }

      resources {
        cpu    = 50
        memory = 32
      }
    }
  }
}

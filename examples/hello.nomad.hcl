# A small web server. Run it with: waggon dev examples/hello.nomad.hcl
job "hello" {
  group "web" {
    # How many copies to run. Each gets a port of its own.
    count = 1

    network {
      # A free port is chosen. Write `static = 8080` inside to choose it yourself.
      port "http" {}
    }

    task "server" {
      # A plain process on the host. Outside dev mode, the client's config must enable this driver.
      driver = "raw_exec"

      env {
        GREETING = "Hello from ${NOMAD_ALLOC_NAME}"
      }

      config {
        # Perl is part of every Debian and Ubuntu system.
        command = "perl"
        args = ["-MIO::Socket::INET", "-e", <<-PERL
          $| = 1;
          my $server = IO::Socket::INET->new(LocalAddr => $ENV{NOMAD_ADDR_http}, Listen => 16, ReuseAddr => 1)
            or die "cannot listen: $!\n";
          print "$ENV{GREETING}. Try: curl http://$ENV{NOMAD_ADDR_http}\n";
          while (my $client = $server->accept) {
            my $request = <$client> // next;
            print $request;
            while (<$client>) { last unless /\S/ }
            print $client "HTTP/1.0 200 OK\r\nContent-Type: text/plain\r\n\r\n$ENV{GREETING}\n";
          }
        PERL
        ]
      }

      # What the scheduler sets aside for it, in MHz and MiB.
      resources {
        cpu    = 50
        memory = 32
      }
    }
  }
}

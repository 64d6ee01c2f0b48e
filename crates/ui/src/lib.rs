//! The web UI: pages rendered on the server.

//! Every request, with its reply, its permission and where it is served.

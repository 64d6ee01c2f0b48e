//! Domain types, their defaults and their validation.

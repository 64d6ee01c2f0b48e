//! Plugins and volumes against a plugin and servers that the test plays.

mod plugins;
mod rig;
mod volumes;

//! The agent's own files, which an isolated task must not see through `chroot_env`.

use std::path::PathBuf;

use crate::AgentSettings;

/// Where the packages of waggon and of Nomad keep the configuration, whether or not it is in use.
const PACKAGED: [&str; 2] = ["/etc/waggon.d", "/etc/nomad.d"];

/// Variables that name a file with a key or a token.
const FILE_VARIABLES: [&str; 9] = [
    "WAGGON_CLIENT_KEY",
    "NOMAD_CLIENT_KEY",
    "CONSUL_CLIENT_KEY",
    "CONSUL_HTTP_TOKEN_FILE",
    "VAULT_CLIENT_KEY",
    "AWS_SHARED_CREDENTIALS_FILE",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "GOOGLE_APPLICATION_CREDENTIALS",
    "CREDENTIALS_DIRECTORY",
];

/// The client adds its own directories and its registries' credentials.
pub(crate) fn of(settings: &AgentSettings) -> Vec<PathBuf> {
    let config = &settings.config;
    let named = [
        &config.join_token_file,
        &config.tls.key_file,
        &config.vault.key_file,
        &config.server.data_dir,
        &config.server.license_path,
        &config.client.host_volumes_dir,
    ];
    let named = named.into_iter().chain(config.consul.as_ref().map(|consul| &consul.key_file));
    let mut paths: Vec<PathBuf> = named.map(PathBuf::from).collect();
    paths.extend(PACKAGED.map(PathBuf::from));
    paths.extend(FILE_VARIABLES.iter().filter_map(std::env::var_os).map(PathBuf::from));
    paths.extend([settings.data_dir(), settings.data_dir().join("server")]);
    // Each file is named too, because it may be a link that leads out of its directory.
    paths.extend(settings.config_paths.iter().cloned());
    paths.into_iter().filter_map(|path| std::path::absolute(path).ok()).collect()
}

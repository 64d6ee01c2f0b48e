//! The names of images, such as `registry.example:5000/team/app:1.2`.

/// Docker Hub, as credential files and helpers know it.
pub(super) const HUB: &str = "https://index.docker.io/v1/";

/// Returns the name without a scheme, and with a tag if it has neither that nor a digest. The
/// name becomes part of a request's path, so it must not be able to end or leave that.
pub(super) fn check(image: &str) -> Result<String, String> {
    if ["oci-archive:", "docker-archive:"].iter().any(|kind| image.starts_with(kind)) {
        return Err("names an archive; give the image's name here, and the file as `load`".into());
    }
    let name = image.trim().trim_start_matches("docker://").trim_start_matches("https://");
    let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "._-/:@[]".contains(letter);
    if !name.chars().all(is_plain) || name.split('/').any(|part| ["", ".", ".."].contains(&part)) {
        return Err(format!("is {image:?}, which is not the name of an image"));
    }
    let has_version = name.rsplit('/').next().is_some_and(|last| last.contains([':', '@']));
    Ok(if has_version { name.to_owned() } else { format!("{name}:latest") })
}

pub(super) fn registry(image: &str) -> &str {
    let is_host = |first: &&str| first.contains(['.', ':']) || *first == "localhost";
    image.split_once('/').map(|(first, _)| first).filter(is_host).map_or(HUB, registry_at)
}

/// The registry that a key of a credential file stands for. A key may be a whole URL.
pub(super) fn registry_at(address: &str) -> &str {
    let rest = address.split_once("://").map_or(address, |(_, rest)| rest);
    match rest.split('/').next().unwrap_or(rest) {
        "docker.io" | "index.docker.io" | "registry-1.docker.io" => HUB,
        host => host,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_gets_its_tag_and_shows_its_registry() {
        for (written, whole, host) in [
            ("docker://redis", "redis:latest", HUB),
            ("team/app@sha256:ab", "team/app@sha256:ab", HUB),
            ("docker.io/library/redis:7", "docker.io/library/redis:7", HUB),
            ("localhost:5000/app", "localhost:5000/app:latest", "localhost:5000"),
        ] {
            assert_eq!((check(written).unwrap().as_str(), registry(whole)), (whole, host));
        }
        for bad in ["../containers/x", "app?all=1", "app:${TAG}", "a b"] {
            assert!(check(bad).unwrap_err().ends_with("not the name of an image"), "{bad}");
        }
    }
}

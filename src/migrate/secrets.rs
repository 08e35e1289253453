//! Tells what may be a secret, where a value has to be copied as it is.

const SECRET_WORDS: [&str; 8] =
    ["secret", "token", "password", "passwd", "credential", "apikey", "accesskey", "webhook"];
/// The variables that the agent reads too.
const SHARED_VARIABLES: [&str; 11] = [
    "AWS_CA_BUNDLE",
    "AWS_DEFAULT_REGION",
    "AWS_EC2_METADATA_SERVICE_ENDPOINT",
    "AWS_EC2_METADATA_SERVICE_ENDPOINT_MODE",
    "AWS_REGION",
    "AWS_STS_REGIONAL_ENDPOINTS",
    "AWS_USE_DUALSTACK_ENDPOINT",
    "AWS_USE_FIPS_ENDPOINT",
    "HTTPS_PROXY",
    "HTTP_PROXY",
    "NO_PROXY",
];

/// For a label or an annotation. Any URL may carry a key.
pub fn may_be_secret(name: &str, value: &str) -> bool {
    let letters = format!("{name} {value}").to_lowercase().replace(['-', '_'], "");
    let is_known = name.starts_with("eks.amazonaws.com/") || name == "iam.amazonaws.com/role";
    !is_known && (value.contains("://") || SECRET_WORDS.iter().any(|word| letters.contains(word)))
}

/// A proxy's address may hold a password.
pub fn is_plain_variable(name: &str, value: &str) -> bool {
    SHARED_VARIABLES.contains(&name.to_uppercase().as_str()) && !value.contains('@')
}

//! Tells what may be a secret, where a value has to be copied as it is.

const SECRET_WORDS: [&str; 9] = ["secret", "token", "password", "passwd", "credential", "key", "auth", "hook", "akia"];
/// An annotation can hold anything, so only these are copied.
const PLAIN_ANNOTATIONS: [&str; 9] = [
    "cluster-autoscaler.kubernetes.io/",
    "eks.amazonaws.com/",
    "fluentbit.io/",
    "iam.amazonaws.com/",
    "karpenter.sh/",
    "kubernetes.io/",
    "linkerd.io/",
    "prometheus.io/",
    "sidecar.istio.io/inject",
];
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

pub fn is_plain_label(name: &str, value: &str) -> bool {
    let letters = format!("{name} {value}").to_lowercase();
    !value.contains(['/', ' ']) && !SECRET_WORDS.iter().any(|word| letters.contains(word))
}

pub fn is_plain_annotation(name: &str, value: &str) -> bool {
    PLAIN_ANNOTATIONS.iter().any(|start| name.starts_with(start)) && !value.contains("://")
}

/// A proxy's address may hold a password.
pub fn is_plain_variable(name: &str, value: &str) -> bool {
    SHARED_VARIABLES.contains(&name.to_uppercase().as_str()) && !value.contains(['@', '?'])
}

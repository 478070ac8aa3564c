/** Which certificates a client trusts. */

import { X509Certificate } from "node:crypto";
import { existsSync, readFileSync } from "node:fs";
import type { AgentOptions } from "node:https";
import { createSecureContext } from "node:tls";

/** Node goes by a list of its own, which lacks what an organisation has added to its machines. */
const SYSTEM_ROOTS = ["/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/cert.pem"];

export function trusting(caFile: string | undefined): AgentOptions {
  const ca = caFile ? certificatesIn(caFile) : systemRoots();
  // Left out, verification could be turned off by NODE_TLS_REJECT_UNAUTHORIZED.
  return { secureContext: createSecureContext({ ca }), rejectUnauthorized: true };
}

function certificatesIn(file: string): string {
  try {
    const certificates = readFileSync(file, "utf8");
    // A secure context takes any text without a word.
    new X509Certificate(certificates);
    return certificates;
  } catch (cause) {
    throw new Error(`No certificate can be read from ${file} (caFile or REACH_CA_FILE).`, { cause });
  }
}

/** Nothing, which stands for Node's list, on a system that has no such file. */
function systemRoots(): Buffer[] | undefined {
  const { SSL_CERT_FILE, NODE_EXTRA_CA_CERTS } = process.env;
  const exists = (file: string | undefined): file is string => file !== undefined && existsSync(file);
  const roots = [SSL_CERT_FILE, ...SYSTEM_ROOTS].find(exists);
  if (!roots) return undefined;
  return [roots, NODE_EXTRA_CA_CERTS].filter(exists).map((file) => readFileSync(file));
}

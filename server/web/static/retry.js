// Fetches JSON that the server computes for one request at a time, and retries while it responds with 503.
export async function fetchWithRetry(url) {
  const signal = AbortSignal.timeout(90_000);
  let response = await fetch(url, { signal });
  for (let attempt = 0; response.status === 503 && attempt < 8; attempt++) {
    await new Promise((resolve) => setTimeout(resolve, 1500));
    response = await fetch(url, { signal });
  }
  return { ok: response.ok, body: await response.json() };
}

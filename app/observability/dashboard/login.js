// This script asks for the API key when the server wants one, and keeps it in this tab.

const KEY_ITEM = "loraplex-key";

function askForKey(refused) {
  $("login").hidden = false;
  $("login-error").hidden = !refused;
  document.querySelector("main").hidden = true;
  $("key").select();
  return new Promise((resolve) => {
    $("login").onsubmit = (event) => {
      event.preventDefault();
      sessionStorage.setItem(KEY_ITEM, $("key").value.trim());
      $("login").hidden = true;
      resolve();
    };
  });
}

// Return the body of a JSON route as `data`, or the server's `error`, or neither if nothing answers.
// This waits for as long as the server refuses the key, and calls `onLocked` when it does.
async function fetchJson(url, onLocked = () => {}) {
  while (true) {
    const key = sessionStorage.getItem(KEY_ITEM);
    const headers = key ? { Authorization: `Bearer ${key}` } : {};
    const response = await fetch(url, { headers, signal: AbortSignal.timeout(5000) }).catch(() => null);
    // A tenant's key gets a 403 from the dashboard's data, and another key would help there too.
    if (![401, 403].includes(response?.status)) {
      const body = await response?.json().catch(() => null);
      document.querySelector("main").hidden = false;
      return response?.ok ? { data: body } : { error: body?.error };
    }
    onLocked();
    await askForKey(key !== null);
  }
}

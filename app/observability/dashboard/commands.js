// This script writes commands that can be pasted into a POSIX shell. They never hold the key.

// Return one shell word that stands for exactly this text.
function shellWord(text) {
  return /^[\w./:-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`;
}

function showCommands(model, needsKey) {
  // The page's own address has the host and any path prefix by which this reader reaches the server.
  const root = new URL(".", location.origin + location.pathname).href.slice(0, -1);
  const body = JSON.stringify({ model, prompt: "Once upon a time", max_tokens: 16 });
  const lines = [
    `curl ${shellWord(`${root}/v1/completions`)}`,
    "-H 'Content-Type: application/json'",
    needsKey && '-H "Authorization: Bearer $LORAPLEX_API_KEY"',
    `-d ${shellWord(body)}`,
  ];
  fill($("curl"), lines.filter(Boolean).join(" \\\n  "));
  fill($("doctor"), `loraplex doctor ${shellWord(root)}`);
  $("key-note").hidden = !needsKey;
}

for (const button of document.querySelectorAll("[data-copy]")) {
  button.onclick = async () => {
    const command = $(button.dataset.copy);
    getSelection().selectAllChildren(command);
    // Over plain HTTP from another machine there is no clipboard object, and only the old way works.
    const copied = await (navigator.clipboard?.writeText(command.textContent).then(
      () => true,
      () => false,
    ) ?? document.execCommand("copy"));
    fill(button, copied ? "Copied" : "Selected");
    setTimeout(() => fill(button, "Copy"), 1500);
  };
}

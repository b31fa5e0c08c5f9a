// Every page works without this. It adds a slider that acts at once, a word while a page loads,
// and progress that keeps itself up to date.
const busy = document.getElementById("busy");

function announce(address) {
  const loads = /[?&](model|edge|whole)=[^&#]/.test(address) || /\/try\?.*text=[^&#]/.test(address);
  const stays = address.split("#")[0] === location.href.split("#")[0];
  if (!stays) busy.textContent = loads ? "Running the model, which first has to load…" : "Loading…";
}

addEventListener("click", (event) => {
  const link = event.target.closest("a:not([download])");
  if (link && !(event.ctrlKey || event.metaKey || event.shiftKey)) {
    announce(new URL(link.getAttribute("href"), location).href);
  }
});
addEventListener("submit", ({ target }) => {
  const given = new URLSearchParams(new FormData(target));
  announce(new URL(`?${given}`, target.action).href);
});
addEventListener("formdata", ({ formData }) => {
  for (const name of new Set(formData.keys())) {
    if (formData.getAll(name).every((value) => value === "")) formData.delete(name);
  }
});
addEventListener("pageshow", () => (busy.textContent = ""));

const slider = document.querySelector("input[name=shown][type=range]");

function withShown(address) {
  const url = new URL(address, location);
  url.searchParams.set("shown", slider.value);
  return url.href;
}

slider?.addEventListener("input", () => {
  slider.nextElementSibling.value = slider.value;
  for (const edge of document.querySelectorAll("#network [data-at]")) {
    edge.setAttribute("display", Number(edge.dataset.at) < slider.valueAsNumber ? "inline" : "none");
  }
});
slider?.addEventListener("change", () => {
  history.replaceState(null, "", withShown(location.href));
  for (const link of document.querySelectorAll("#network a")) {
    link.setAttribute("href", withShown(link.getAttribute("href")));
  }
});

async function keepUp() {
  const section = document.querySelector(".live");
  if (!section) return;
  if (!document.hidden && !section.querySelector(":focus, [open]")) {
    try {
      const text = await (await fetch(location.href)).text();
      const page = new DOMParser().parseFromString(text, "text/html");
      const fresh = page.getElementById(section.id);
      if (fresh) section.replaceWith(fresh);
      busy.textContent = fresh ? "" : page.querySelector(".error").textContent;
    } catch {
      busy.textContent = "The explorer does not answer, so this may be out of date.";
    }
  }
  setTimeout(keepUp, 3000);
}
setTimeout(keepUp, 3000);

// Light or dark: the system's choice, until the viewer makes one.

const STORED = "reach-theme";

export const THEMES = ["system", "light", "dark"];
export const theme = () => localStorage.getItem(STORED) ?? "system";

export function applyTheme() {
  document.documentElement.dataset.theme = theme();
}

export function chooseTheme(name) {
  localStorage.setItem(STORED, name);
  applyTheme();
}
